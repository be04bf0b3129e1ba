"""What runs in a job for an SSH session, whether a user's or another node's."""

VENV = "/tmp/dstackd-venv"  # Where any user of an image may write.
VENV_VARIABLE = "DSTACKD_VENV"  # Set only in a container: a host's /tmp is everybody's.
ACTIVATE_VENV = f'if [ -d "${VENV_VARIABLE}" ]; then export VIRTUAL_ENV={VENV} PATH="{VENV}/bin:$PATH"; fi'

# No login shell: the profile of many a system would replace the job's PATH.
_SESSION = f"""
if [ -n "$1" ]; then export TERM="$1"; [ "$PAGER" != cat ] || unset PAGER; fi
{ACTIVATE_VENV}
export SHELL="$(command -v bash || echo /bin/sh)"
[ $# = 1 ] || exec "$SHELL" -c "$2"
exec "$SHELL"
"""
# It takes the terminal's type or "", then the command if there is one.
SHELL = ["/bin/sh", "-c", _SESSION, "sh"]

SFTP_COMMAND = (
    "PATH=$PATH:/usr/lib/openssh:/usr/libexec/openssh:/usr/lib/ssh:/usr/libexec/ssh:/usr/libexec; "
    "exec sftp-server"
)
