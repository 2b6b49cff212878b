import sys

from jobs.worker import serve

serve(*sys.argv[1:])
