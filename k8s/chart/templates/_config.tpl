{{- define "memplane.bytes" -}}
{{- mul (regexFind "^[0-9]+" .) (get (dict "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776) (regexFind "[MGT]i$" .)) -}}
{{- end }}

{{/* The pool's slabs, and room for Ray's other objects. */}}
{{- define "memplane.storeBytes" -}}
{{- add (include "memplane.bytes" .Values.worker.dram) 268435456 -}}
{{- end }}

{{- define "memplane.selector" -}}
memplane/release: {{ .Release.Name | quote }}
{{- end }}

{{/* Helm's own toString gives a large number an exponent. */}}
{{- define "memplane.text" -}}
{{- kindIs "string" . | ternary . (toJson .) -}}
{{- end }}

{{- define "memplane.image" -}}
{{- printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | include "memplane.text") | quote -}}
{{- end }}

{{/* "true", if the ingresses run on workers. */}}
{{- define "memplane.isSpread" -}}
{{- if eq (dig "placement" "head" (.Values.config.http | default dict) | lower) "any" }}true{{ end -}}
{{- end }}

{{/* Empty if Helm cannot read the Secret, as under `helm template`. actors/mounted_secret.py does the same. */}}
{{- define "memplane.secretDigest" -}}
{{- if .Values.secret -}}
{{- with (lookup "v1" "Secret" .Release.Namespace .Values.secret).data -}}
{{- $text := "" -}}
{{- range $name, $value := . }}{{ $text = printf "%s%s=%s;" $text $name $value }}{{ end -}}
{{- sha256sum $text -}}
{{- end -}}
{{- end -}}
{{- end }}

{{/* A pod keeps the variables that it started with, so an API key that left only the Secret would still be accepted. */}}
{{- define "memplane.checkRemovedKeys" -}}
{{- $entries := (lookup "v1" "Secret" .Release.Namespace .Values.secret).data | default dict -}}
{{- $tenants := (include "memplane.config" . | fromJson).tenants | toJson | replace "$${" "" -}}
{{- $secrets := regexFindAll `"secret":"[^"]*"` $tenants -1 | join "" -}}
{{- range regexFindAll `\$\{\w+` $secrets -1 -}}
{{- $name := trimPrefix "${" . -}}
{{- if not (or (hasKey $entries $name) (hasKey ($.Values.env | default dict) $name)) -}}
{{- fail (printf "The Secret has no %s, which config.tenants uses as an API key. To revoke that key, put it back with a new value." $name) -}}
{{- end -}}
{{- end -}}
{{- end }}

{{/* What Kubernetes would accept, and that could not run. */}}
{{- define "memplane.check" -}}
{{- $worker := .Values.worker -}}
{{- if gt (len .Release.Name) 47 }}{{ fail "KubeRay takes a name of at most 47 characters. Shorten the release's." }}{{ end -}}
{{- if gt (int $worker.min) (int $worker.max) }}{{ fail "worker.min is above worker.max. Raise worker.max." }}{{ end -}}
{{- if lt (include "memplane.bytes" $worker.memory | int64) (add (include "memplane.storeBytes" .) 3221225472) -}}
{{- fail "worker.memory must hold worker.dram, 256Mi for Ray and at least 3Gi for a replica. Raise it, or lower worker.dram." -}}
{{- end -}}
{{- $config := .Values.config -}}
{{- if or (hasKey $config "state_dir") (pick ($config.http | default dict) "host" "port") (pick ($config.pool | default dict) "dram" "disks") -}}
{{- fail "The chart sets state_dir, http.host, http.port, pool.dram and pool.disks. Remove them from `config`, and see worker.dram and worker.disk." -}}
{{- end -}}
{{- if and (include "memplane.isSpread" .) (not $config.database) -}}
{{- fail "Ingresses on workers need PostgreSQL. Set config.database, or leave config.http.placement out." -}}
{{- end -}}
{{- if and .Values.head.redis.required (not .Values.head.redis.address) -}}
{{- fail "The cluster outlives its head only with Redis. Set head.redis.address to HOST:PORT." -}}
{{- end -}}
{{- $shared := .Values.shared -}}
{{- if and $shared.url $shared.claim }}{{ fail "Both shared.url and shared.claim are set. Keep one." }}{{ end -}}
{{- if and (or $shared.url $shared.claim) (not $shared.capacity) }}{{ fail "The shared tier has no limit. Set shared.capacity." }}{{ end -}}
{{- if hasKey ($config.pool | default dict) "shared" }}{{ fail "The chart sets pool.shared. Remove it from `config`, and see `shared`." }}{{ end -}}
{{- if not $config.models }}{{ fail "config.models is empty. Name a model." }}{{ end -}}
{{- if and $config.policy (not (isAbs $config.policy)) (not (hasKey .Values.files (clean $config.policy))) -}}
{{- fail (printf "config.policy is %q, which is not among `files`. Add it with --set-file." $config.policy) -}}
{{- end -}}
{{- end }}

{{/* The whole configuration, as JSON. */}}
{{- define "memplane.config" -}}
{{- $pool := dict "dram" (printf "%sB" .Values.worker.dram) -}}
{{- if and .Values.worker.disk.capacity (not .Values.worker.disk.hostPath) }}{{ $_ := set $pool "ephemeral_disks" true }}{{ end -}}
{{- with .Values.worker.disk.capacity }}{{ $_ := set $pool "disks" (list (dict "path" "/var/lib/memplane/kv/pool" "capacity" (printf "%sB" .))) }}{{ end -}}
{{- with .Values.shared }}{{ if or .url .claim -}}
{{- $shared := dict "url" (.url | default "/var/lib/memplane/shared/pool") "capacity" (printf "%sB" .capacity) -}}
{{- range $key, $value := pick . "endpoint" "region" }}{{ if $value }}{{ $_ := set $shared $key $value }}{{ end }}{{ end -}}
{{- $_ := set $pool "shared" $shared -}}
{{- end }}{{ end -}}
{{- $own := dict "http" (dict "host" "0.0.0.0" "port" 8000) "state_dir" "/var/lib/memplane/state/own" "pool" $pool -}}
{{- $config := mustMergeOverwrite (deepCopy .Values.config) $own -}}
{{- if not $config.tenants -}}
{{- $app := dict "name" "app" "secret" "${APP_KEY}" "roles" (list "use") -}}
{{- $admin := dict "name" "admin" "secret" "${ADMIN_KEY}" "roles" (list "use" "curate" "approve" "admin") -}}
{{- $_ := set $config "tenants" (dict "default" (dict "keys" (list $app $admin))) -}}
{{- end -}}
{{- toJson $config -}}
{{- end }}
