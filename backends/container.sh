# Runs as root in place of the command of a job's image. $key and $port come before it.
