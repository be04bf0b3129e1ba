"""The script that joins its input and output to a port of a container's `localhost`, with what the image has.

It says `closed`, `helpless` or its pid. Docker does not tell when a program closes its output, so a relay
that outlives the port's end of file prints `ended` and the number of bytes on its standard error.
"""

from __future__ import annotations

import shlex

from .execs import SAY

_PYTHON = r"""
import os, _socket, _thread, sys
port = _socket.socket(_socket.AF_INET6 if ":" in sys.argv[1] else _socket.AF_INET)
port.connect((sys.argv[1], int(sys.argv[2])))
port.setsockopt(_socket.IPPROTO_TCP, _socket.TCP_NODELAY, 1)
def copy(source, target):
    count = 0
    try:
        for data in iter(lambda: os.read(source, 262144), b""):
            while data:
                size = os.write(target, data)
                count, data = count + size, data[size:]
    except OSError:
        pass
    return count
def send():
    try:
        copy(0, port.fileno())
        port.shutdown(_socket.SHUT_WR)
    finally:
        sending.release()
sending = _thread.allocate_lock()
sending.acquire()
_thread.start_new_thread(send, ())
os.write(2, ("ended %d\n" % copy(port.fileno(), 1)).encode())
sending.acquire()
"""

# Debian and Ubuntu always have Perl, with this one module.
_PERL = r"""
use Socket qw(:DEFAULT :addrinfo IPPROTO_TCP TCP_NODELAY);
my (undef, $to) = getaddrinfo($ARGV[0], $ARGV[1], {socktype => SOCK_STREAM});
socket(PORT, $to->{family}, SOCK_STREAM, 0) && connect(PORT, $to->{addr}) or exit 1;
setsockopt(PORT, IPPROTO_TCP, TCP_NODELAY, 1);
binmode $_ for STDIN, STDOUT, PORT;
sub copy {
    my ($source, $target, $count, $data) = (@_, 0);
    while (sysread($source, $data, 262144)) {
        while (length $data) {
            my $size = syswrite($target, $data) or return $count;
            $count += $size;
            substr($data, 0, $size, "");
        }
    }
    return $count;
}
defined(my $child = fork) or exit 1;
if (!$child) { copy(\*STDIN, \*PORT); shutdown(PORT, 1); exit }
syswrite(STDERR, "ended " . copy(\*PORT, \*STDOUT) . "\n");
wait;
"""

# By itself socat would end both directions soon after either. Here only the port's end of file does.
_SOCAT = """
case $0 in *:*) to="TCP6:[$0]" ;; *) to=TCP4:$0 ;; esac
socat -b 65536 -t 86400 STDIO,shut-close "$to:$1,nodelay" | { cat; kill 0; }
"""
_BASH = 'exec 3<>"/dev/tcp/$0/$1" || exit; cat <&0 >&3 & cat <&3; kill $!'

# The kernel's tables tell whether anything listens, where a trial connection would use up a server that
# takes only one. They list the listeners (0A) first.
_FIND_ADDRESS = """
address=
[ -r /proc/net/tcp ] || address=127.0.0.1
for table in /proc/net/tcp /proc/net/tcp6; do
    [ -r $table ] && while read -r _ own _ state _; do
        case $state in st) continue ;; 0A) ;; *) break ;; esac
        case $own in
        00000000:$2 | *0100007F:$2 | 00000000000000000000000000000000:$2) address=127.0.0.1 ;;
        00000000000000000000000001000000:$2) address=${address:-::1} ;;
        esac
    done <$table
done
"""

# The best first. With all but the first two, the port's end of file ends both directions. The last two may
# not pass on the visitor's.
_SCRIPT = f"""{_FIND_ADDRESS}
[ -n "$address" ] || {{ {SAY} closed; exit; }}
PATH=/usr/bin:/bin:$PATH  # A job's own Python may be a slow shim, or half installed.
has() {{ IFS=:; for folder in $PATH; do [ -x "$folder/$1" ] && return; done; }}
relay() {{ {SAY} $$; exec "$@"; }}
has python3 && relay python3 -I -S -c {shlex.quote(_PYTHON)} "$address" $1
has perl && relay perl -e {shlex.quote(_PERL)} "$address" $1
has busybox && has nc && relay busybox nc "$address" $1
has socat && relay /bin/sh -c {shlex.quote(_SOCAT)} "$address" $1
has bash && relay bash -c {shlex.quote(_BASH)} "$address" $1
has nc && relay nc "$address" $1
{SAY} helpless
"""


def relay_script(port: int) -> str:
    return f"set -f -- {port} {port:04X}\n{_SCRIPT}"
