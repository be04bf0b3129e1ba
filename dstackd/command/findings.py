def print_finding(subject: str, message: str, *, is_ok: bool) -> None:
    print(f"  {'ok  ' if is_ok else 'FAIL'}  {subject}: {' '.join(message.splitlines())}", flush=True)
