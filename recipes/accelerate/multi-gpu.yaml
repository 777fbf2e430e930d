# Data-parallel on one machine: each GPU holds the whole model and processes part of every batch.
# accelerate launch --config_file multi-gpu.yaml -m rlhf run recipe.yaml
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8 # the number of GPUs
