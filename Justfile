set positional-arguments

# List the recipes
default:
    @just --list

# Run a playbook
run *arguments:
    ci/dev run "$@"

# Run every test, or those that match a filter
test *filter:
    ci/dev test "$@"

# Build the release binaries
build:
    ci/dev build

# Check formatting and lints
lint:
    ci/dev lint

# Run a benchmark; `just bench --help` lists them
bench *arguments:
    ci/dev bench "$@"

# Run the patient-facility-throughput example, with its mock API and PostgreSQL
pft *arguments:
    examples/pft/run "$@"

# Start three meta nodes, workers and a compactor as local processes
cluster *arguments:
    ci/cluster "$@"

# Lint the Helm chart with each environment's values
chart:
    for values in helm/noetl/values-*.yaml; do helm lint helm/noetl -f "$values"; done

# Make a release archive in dist/
dist:
    ci/dist

# Create a kind cluster, build the image and install the chart
kind *arguments:
    deploy/kind/up "$@"

# Run the long fault campaign
chaos faults="200":
    CHAOS_FAULTS={{faults}} ci/dev test chaos::processes --nocapture

# Run the fault campaign on deploy/compose.yaml
chaos-containers faults="40":
    CHAOS_FAULTS={{faults}} ci/dev test chaos::containers --nocapture

# Install and operate the chart on a kubelet in a container
kubernetes:
    ci/dev test deployment::kubernetes --skip the_release_is_upgraded --ignored --nocapture --test-threads 1

# Upgrade a loaded cluster from a release's binaries
upgrade release="b11f675":
    NOETL_RELEASED_BIN=$(ci/build-release "{{release}}") ci/dev test the_release_is_upgraded --ignored --nocapture --test-threads 1

# Install the command line with `cargo install`, on a prebuilt RocksDB if micromamba can fetch one
install *arguments:
    ci/dev install "$@"

# Write the reference pages that come from the code
docs:
    UPDATE_DOCS=1 ci/dev test manual::reference
