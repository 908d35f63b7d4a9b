servingEngineSpec:
  modelSpec:
  - name: "chat"
    repository: "vllm/vllm-openai"
    tag: "v0.32.0"
    modelURL: "Qwen/Qwen3-8B"
    replicaCount: 2
    requestGPU: 1
    hf_token: hf_abcdefghijklmnopqrstuvwxyz0123456789

    vllmConfig:
      maxModelLen: 8192
      maxNumSeqs: 8  # see the runbook
      extraArgs: ["--enforce-eager"]
