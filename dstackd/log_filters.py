import logging


class WithoutTraceback(logging.Filter):
    """For beat, which logs one for each try while the database is away."""

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg, record.args, record.exc_info = record.getMessage().partition("\n")[0], None, None
        return True
