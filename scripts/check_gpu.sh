#!/usr/bin/env bash
# Check the kernel and both programs on this machine's GPU, and time them. It needs no dataset.
# Arguments choose among: right whole fast (default: all). Logs and runs go to OUTPUT.
#   bash scripts/check_gpu.sh right fast
source "$(dirname "$0")/common.sh"
cd "$root"
device=${DEVICE:-cuda} output=${OUTPUT:-runs/check_gpu}
mkdir -p "$output"
"$PYTHON" - "$device" << 'END' # an unusable card ends this with its cause
import sys
from engine.devices import choose_device
from util.errors import one_line_errors
with one_line_errors():
    choose_device(sys.argv[1])
END

right() { # The op against its reference; then under NVIDIA's memory and race checks, if present.
    "$PYTHON" -m pytest tests/test_deform_attn.py
    command -v compute-sanitizer > /dev/null || { echo "skipped: compute-sanitizer" && return; }
    for tool in memcheck racecheck; do
        compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name kns=deform_attn \
            "$PYTHON" -c 'from models.ops import kernels as k; k.verify(k.build("cuda.cu")[0], "cuda")'
    done
}

whole() { # The golden model; then each program on scenes, killed once, resumed, used and exported.
    "$PYTHON" -m pytest tests/test_golden_model.py
    local runs flags
    runs=$(mktemp -d "$output/runs-XXXX")
    for program in open_world ood; do
        flags=(--benchmark scenes --device "$device" --output "$runs/$program" --save-every 1)
        flags+=(--max-steps "${STEPS:-1000}")
        "$PYTHON" "main_$program.py" "${flags[@]}" &
        until [[ -n $(find "$runs" -name train.pt) ]] || ! kill -0 $! 2> /dev/null; do sleep 0.2; done
        kill -KILL $! 2> /dev/null || true
        wait || true
        NPROC=1 launch "$program" "${flags[@]}"
    done
    flags=(--device "$device" --max-steps 22 --max-images 64) # on every GPU that there is
    for benchmark in scenes-6+4 scenes-open-vocabulary; do
        launch ood --benchmark "$benchmark" "${flags[@]}" --output "$runs/$benchmark"
    done
    for method in plain vos; do
        launch ood --benchmark scenes --method "$method" "${flags[@]}" --output "$runs/$method"
    done
    launch open_world --benchmark scenes --precision fp16 "${flags[@]}" --output "$runs/fp16"
    launch open_world --benchmark scenes --compile "${flags[@]}" --output "$runs/compiled"
    launch open_world --benchmark scenes --preset laptop --backbone-weights none --short-side 98 \
        "${flags[@]}" --output "$runs/laptop"
    for run in "$runs/open_world/task1" "$runs/ood"; do
        "$PYTHON" predict.py --checkpoint "$run" --device "$device" --output "$runs/found" docs/taught.jpg
        "$PYTHON" export.py --checkpoint "$run" --output "$runs/model.onnx"
    done
}

fast() {
    "$PYTHON" -m benchmarks.speed --device "$device" --repeats 10 o1o op sr_vae memory
}

for part in ${*:-right whole fast}; do
    [[ $part =~ ^(right|whole|fast)$ ]] || { echo "error: $part is not right, whole or fast" >&2 && exit 1; }
    "$part" 2>&1 | tee "$output/$part.log"
done
