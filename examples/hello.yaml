# hostler run examples/hello.yaml
name: hello
command: echo "Job $HOSTLER_JOB_ID on $HOSTLER_NODE has $HOSTLER_CPUS core(s) and the GPU $CUDA_VISIBLE_DEVICES"
gpus: 1
