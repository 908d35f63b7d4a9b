apiVersion: v1
kind: Pod
metadata: {name: chat}
spec:
  containers:
    - name: vllm
      image: vllm/vllm-openai:v0.32.0
      command:
        - sh
        - -c
        - >-
          vllm serve Qwen/Qwen3-8B
          --enforce-eager
          --max-model-len 8192
          --max-num-seqs 8
