"""What other projects install from safetensors, torchvision, timm, diffusers or accelerate.

No method lives here. The scripts reach these modules through `common`.
"""
