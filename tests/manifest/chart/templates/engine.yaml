{{- range .Values.servingEngineSpec.modelSpec }}
{{- $words := list "vllm" "serve" .modelURL (ternary "--enable-prefix-caching" "--no-enable-prefix-caching" (.vllmConfig.enablePrefixCaching | default false)) }}
{{- $config := .vllmConfig }}
{{- range $key := list "maxModelLen" "maxNumSeqs" }}
{{- with get $config $key }}{{ $words = append $words (printf "--%s=%v" (kebabcase $key) .) }}{{ end }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {name: {{ .name }}}
spec:
  replicas: {{ .replicaCount }}
  selector: {matchLabels: {app: {{ .name }}}}
  template:
    metadata: {labels: {app: {{ .name }}}}
    spec:
      containers:
        - name: vllm
          image: {{ .repository }}:{{ .tag }}
          command: {{ concat $words (.vllmConfig.extraArgs | default list) | toJson }}
          env: {{ .env | default list | toJson }}
          startupProbe: {{ toJson $.Values.servingEngineSpec.startupProbe }}
{{- end }}
