#!/bin/sh
# Records the schema and the public Go packages in tools/api/, or fails if either has
# broken what is recorded there. Additions pass.
set -eu
cd "$(dirname "$0")/../.."
module=$(go list -m)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Export data names source files. Blanking a folder with as many bytes keeps
# the data valid, and keeps the recording machine out of it.
blank() {
	LC_ALL=C FOLDER="$1/" perl -0777 -pe 's/\Q$ENV{FOLDER}\E/"_" x length $&/ge'
}

case "${1:-}" in
record)
	mkdir -p tools/api
	bin/buf build --exclude-source-info -o tools/api/schema.binpb
	bin/apidiff -m -w "$scratch/go" "$module"
	blank "$PWD" <"$scratch/go" | blank "$(go env GOMODCACHE)" | blank "$(go env GOCACHE)" | blank "$(go env GOROOT)" | gzip -9n >tools/api/go.export.gz
	;;
check)
	status=0
	bin/buf breaking --against tools/api/schema.binpb || status=1
	gzip -dc tools/api/go.export.gz >"$scratch/go"
	# apidiff exits with 0 whatever it finds.
	if ! bin/apidiff -m -incompatible "$scratch/go" "$module" >"$scratch/breaks" 2>"$scratch/log"; then
		cat "$scratch/log" >&2
		exit 1
	fi
	if grep . "$scratch/breaks"; then
		status=1
	fi
	[ "$status" = 0 ] || echo "these changes break the API that is recorded in tools/api/" >&2
	exit "$status"
	;;
*)
	echo "usage: $0 record|check" >&2
	exit 2
	;;
esac
