# Runs as root in place of the command of a job's image, with a public key and a port as its arguments.
# Providers limit its length. It is sent without indents and comments, so no text may span lines.

umask 022
own=/.dstackd
give_up() {
    echo "dstackd: The image $*" | tee $own/failure 2>/dev/null
    exit 86
}

mkdir -p $own/bin $own/.ssh && [ -w /etc/passwd ] ||
    give_up "does not run as root with a writable disk. Use one whose USER is root."
# Some providers restart a container that exits.
cat $own/failure 2>/dev/null && exit 86

# An SSH session has none of this. The agent gives it to the job.
(umask 077 && cat /proc/self/environ >$own/environ)
pwd >$own/cwd
PATH=$PATH:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin

# The agent uses it too, for git. It takes a package, and then its names for rpm and for the others.
cat >$own/install <<'END'
unset LD_LIBRARY_PATH LD_PRELOAD
has() { command -v "$1" >/dev/null; }
run() { if has timeout; then timeout 150 "$@"; else "$@"; fi; }
if has apt-get; then
    export DEBIAN_FRONTEND=noninteractive
    run apt-get update -qq
    run apt-get install -qy --no-install-recommends $1
    exit
fi
for tool in dnf microdnf yum; do
    if has $tool; then run $tool install -y ${2:-$1}; exit; fi
done
if has apk; then run apk add ${3:-$1}; exit; fi
if has zypper; then run zypper -n install ${3:-$1}; exit; fi
echo "It has no package manager."
exit 1
END
add() { sh $own/install "$@" </dev/null >$own/install.log 2>&1; }

has_sshd() { sshd=$(command -v sshd) && command -v ssh-keygen >/dev/null; }
has_python() {
    probe='import ctypes,json,sys,zlib;assert sys.version_info>=(3,8);print(sys.executable)'
    for name in python3 python python3.13 python3.12 python3.11 python3.10 python3.9 python3.8; do
        found=$($name -I -S -c "$probe" 2>/dev/null) && ln -sf "$found" $own/bin/python3 && return
    done
    return 1
}

lacks=
has_sshd || add openssh-server 'openssh-server openssh-clients' openssh
has_sshd || lacks="sshd and "
# On older systems `python3` is too old, and a newer one has another name.
has_python || [ -n "$lacks" ] || { add python3 && ! has_python && add python3.8 python3.11 python311; }
has_python || lacks="${lacks}Python 3.8 or later"
[ -z "$lacks" ] ||
    give_up "lacks ${lacks% and }, which could not be installed. $(grep . $own/install.log | tail -n 1 | cut -c -300)"

# Root's own account may be locked, have no shell, or let in keys that came with the image.
grep -q ^dstackd: /etc/passwd || printf '\ndstackd:*:0:0::%s:/bin/sh\n' $own >>/etc/passwd
grep -q ^sshd: /etc/passwd || echo 'sshd:*:65533:65533::/:/bin/false' >>/etc/passwd
mkdir -p /run/sshd /var/empty
echo "$1" >$own/.ssh/authorized_keys
printf 'PATH=%s\nLD_LIBRARY_PATH=%s\n' "$own/bin:$PATH" "$LD_LIBRARY_PATH" >$own/.ssh/environment
# The image's libraries, such as conda's OpenSSL, can break the system's programs.
unset LD_LIBRARY_PATH LD_PRELOAD
[ -f $own/host_key ] || ssh-keygen -q -t ed25519 -N '' -f $own/host_key
cat >$own/sshd_config <<END
Port $2
HostKey $own/host_key
AllowUsers dstackd
PermitRootLogin yes
AuthenticationMethods publickey
PermitUserEnvironment yes
StrictModes no
MaxStartups 100:30:200
PidFile none
END
why=$("$sshd" -t -f $own/sshd_config 2>&1) || give_up "has an sshd that does not start." $why
exec "$sshd" -De -f $own/sshd_config
