# For full fine-tuning (`lora: null`): shards the weights, gradients and optimiser state across the GPUs.
# accelerate launch --config_file fsdp2.yaml -m rlhf run recipe.yaml
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8 # the number of GPUs
fsdp_config:
  fsdp_version: 2 # rlhf shards each layer itself, and ignores other FSDP options
