#!/usr/bin/env bash
# Every check that needs a GPU. Run it from the checkout, with the `peers` extra installed:
#   bash bench/gpu.sh CIFAR10_DIRECTORY [tests] [teacher] [student] [speed] [memory]
set -euo pipefail
data=$1
shift
shape='--width 256 --heads 4 --depth 8'

for part in ${@:-tests teacher student speed memory}; do
    case $part in
    tests)
        python -m pytest tests/test_gpu.py
        ;;
    teacher)
        python repa.py --preset cifar10 --variant dino --data "$data" --compile --out runs/cifar10
        ;;
    student)
        python dmd2_lora.py --teacher runs/cifar10 --num-samples 50000
        python fid.py samples/ "$data"
        python dmd2_lora.py --sample --teacher runs/cifar10 --num-samples 50000
        python fid.py samples/ "$data"
        ;;
    speed)
        python -m bench.steps --parts dmd teacher --shape "$shape" --compile
        python -m bench.backbone --shape '--preset b' --batch-size 64 --compile
        python -m bench.scoring --count 10000 --peers torch-fidelity --device cuda
        ;;
    memory)
        python -m bench.memory --precision bf16
        python -m bench.memory --precision fp16
        ;;
    *)
        echo "Unknown part: $part" >&2
        exit 2
        ;;
    esac
done
