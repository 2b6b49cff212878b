#!/usr/bin/env bash
# A week with the `heterps` command, on click logs. It needs the `serve` extra, and uses a GPU if
# there is one. It works in the empty folder that you name, or else in a temporary one.
set -euo pipefail
here="$(cd "$(dirname "$0")" && pwd)"
cd "${1:-$(mktemp -d)}"
python "$here/write_logs.py"

echo "Monday: train in one process."
heterps train monday.csv --epochs 1 --out model --publish versions

echo "Tuesday: go on with two ranks and little memory, and publish a delta."
torchrun --standalone --nproc-per-node 2 -m heterps train tuesday.csv --init model --out model \
  --publish versions --device-memory 1MB --host-memory 1MB --disk scratch
ls -d versions/*-*
heterps verify versions/*-*

echo "Wednesday: serve the latest version, on a free port."
heterps serve versions --watch versions --port 0 >server.txt &
server=$!
trap 'kill $server; wait $server' EXIT
until grep -qs Serving server.txt; do kill -0 $server; sleep 0.2; done
url=$(sed -n 's/^Listening on //p' server.txt)
python "$here/ask.py" "$url"

echo "Thursday: erase a user from the model, its versions and the server."
heterps erase model user=alice --publish versions
python "$here/ask.py" "$url" --until-gone alice

echo "Friday: predict."
heterps predict model friday.csv --out predictions.csv
head -n 4 predictions.csv
