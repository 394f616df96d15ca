# Sourced by the other scripts. They stop at the first error.
#   PYTHON   the interpreter (default: the checkout's .venv, else python3)
#   NPROC    processes on this node (default: one for each GPU, or 1)
#   LAUNCH   torchrun's own flags, for several nodes (default: --standalone)
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if [[ -z ${PYTHON:-} ]]; then
    PYTHON=python3
    [[ ! -x $root/.venv/bin/python ]] || PYTHON=$root/.venv/bin/python
fi

# Create .venv, and install a requirements file unless that is done.
install() {
    local python=$PYTHON stamp=$root/.venv/installed-${1//\//-}
    PYTHON=$root/.venv/bin/python
    if [[ ! -e $stamp ]]; then # also after a failed attempt, which may leave no pip
        "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11, 4))' || {
            echo "error: $python is older than Python 3.11.4; set PYTHON to a newer one" >&2
            exit 1
        }
        "$python" -m venv "$root/.venv"
    fi
    if ! cat "$root/requirements.txt" "$root/$1" | cmp -s - "$stamp"; then
        "$PYTHON" -m pip install --disable-pip-version-check -r "$root/$1"
        cat "$root/requirements.txt" "$root/$1" > "$stamp"
    fi
}

# Runs main_<the first argument>.py, with the rest as its flags.
launch() {
    if [[ -z ${NPROC:-} ]]; then
        NPROC=1
        if command -v nvidia-smi > /dev/null; then
            NPROC=$("$PYTHON" -c 'import torch; print(max(1, torch.cuda.device_count()))')
        fi
    fi
    if [[ $NPROC == 1 && -z ${LAUNCH:-} ]]; then # torchrun would only add seconds, and a long report
        "$PYTHON" "$root/main_$1.py" "${@:2}"
    else
        # shellcheck disable=SC2086
        "$PYTHON" -m torch.distributed.run ${LAUNCH:---standalone} --nproc-per-node "$NPROC" \
            "$root/main_$1.py" "${@:2}"
    fi
}

# Sets `flags`, `benchmark` and `output`. Arguments: an ablation's name (or nothing), the default
# benchmark, and the user's flags.
ood_experiment() {
    local name=$1
    benchmark=$2 output='' flags=()
    shift 2
    while (($#)); do
        case $1 in
            --benchmark | --output) printf -v "${1#--}" %s "${2:?$1 needs a value}" && shift ;;
            --benchmark=*) benchmark=${1#*=} ;;
            --output=*) output=${1#*=} ;;
            --task | --task=* | --checkpoint | --checkpoint=*)
                echo "error: this script chooses ${1%%=*} itself; drop it" >&2
                exit 1
                ;;
            --seed=*) SEEDS=${1#*=} && flags+=("$1") ;;
            --seed) SEEDS=${2:-} && flags+=("$1") ;;
            *) flags+=("$1") ;;
        esac
        shift
    done
    output=${output:-${name:+runs/$(basename "$benchmark")/$name}}
    flags=(--benchmark "$benchmark" ${flags[@]+"${flags[@]}"})
}

# The same with O1O's maps. A --geometry among the user's flags comes later, and so wins.
experiment() {
    ood_experiment "$@"
    [[ $benchmark != [ms]owod ]] || flags=(--geometry omnidata "${flags[@]}")
}

# The same for an OOD table, whose papers train on every image.
ood_table() {
    ood_experiment "$@"
    [[ ! $benchmark =~ ^(voc|bdd)$ ]] || flags=(--held-out 0 "${flags[@]}")
}

# One row of an OOD table, for each of SEEDS. Arguments: the row's name, and its flags.
ood_row() {
    for seed in ${SEEDS:-42}; do
        launch ood --seed "$seed" ${flags[@]+"${flags[@]}"} "${@:2}" --output "$output/$1/seed$seed"
    done
}

# One row of an ablation: task 1 for each of SEEDS. Arguments: the row's name, and its flags.
rows=()
row() {
    rows+=("$1")
    for seed in ${SEEDS:-42}; do
        launch open_world --task 1 --seed "$seed" --scoring paper "${flags[@]}" "${@:2}" \
            --output "$output/$1/seed$seed"
    done
}

# Print and write the table of the rows so far. Of several nodes, the first one does.
tabulate() {
    [[ ${SLURM_NODEID:-0} == 0 ]] || return 0
    PYTHONPATH=$root "$PYTHON" -m scripts.tabulate "$@" "$output" "${rows[@]}"
}
