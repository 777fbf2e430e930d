# Two machines that share the run's folder. Full fine-tuning is sharded, and LoRA is data-parallel.
# Run this on each machine:
# accelerate launch --config_file multi-node.yaml --machine_rank N --main_process_ip HOST -m rlhf run recipe.yaml
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 2
num_processes: 16 # the total number of GPUs
main_process_port: 29500
rdzv_backend: static
same_network: true
fsdp_config:
  fsdp_version: 2
