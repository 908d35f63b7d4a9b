apiVersion: v1
kind: Pod
metadata: {name: chat}
spec:
  containers:
    - name: vllm
      image: "vllm/vllm-openai:v0.32.0"
      command: ["python3", "-m", "vllm.entrypoints.openai.api_server"]
      args: ["--model=Qwen/Qwen3-8B", "--max-model-len=8192", "--max-num-seqs=8", "--enforce-eager"]  # all flags
