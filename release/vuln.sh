#!/usr/bin/env bash
# What `make vuln` runs. A machine that cannot reach the vulnerability database
# skips the check and says so; with VULN_REQUIRED set, that is a failure.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

GOVULNCHECK=golang.org/x/vuln/cmd/govulncheck@v1.11.0
DATABASE=${VULN_DATABASE:-https://vuln.go.dev} # or a mirror, or file:///a/copy

command -v curl >/dev/null || { echo "vuln: curl is not on PATH" >&2; exit 1; }

# govulncheck would find out only after it has been built and has loaded every package.
if ! why=$(curl --silent --show-error --fail --max-time 20 --output /dev/null "$DATABASE/index/db.json" 2>&1); then
  echo "vuln: SKIPPED, nothing was checked: cannot reach $DATABASE ($why)" >&2
  [[ -z ${VULN_REQUIRED:-} ]]
  exit
fi
go run "$GOVULNCHECK" -db "$DATABASE" ./cmd/...
