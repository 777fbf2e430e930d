# Two machines that share the run's folder. It shards as fsdp2.yaml does, and is data-parallel under LoRA.
# On each: accelerate launch --config_file multi-node.yaml --machine_rank N --main_process_ip HOST -m rlhf run recipe.yaml
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 2
num_processes: 16 # the GPUs of all machines together
main_process_port: 29500
rdzv_backend: static
same_network: true
fsdp_config:
  fsdp_version: 2
