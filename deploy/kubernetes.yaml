# Untested: this has never been applied to a cluster. Push the image from the Dockerfile, put its name below, and then:
#   kubectl create secret generic candor --from-literal=api-key=KEY
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: candor
spec:
  replicas: 2
  selector:
    matchLabels: {app: candor}
  template:
    metadata:
      labels: {app: candor}
    spec:
      # The pause before SIGTERM, then --drain-seconds, and a little more.
      terminationGracePeriodSeconds: 70
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: candor
          image: candor
          # With a number for --ctx, every replica has the same window or does not start.
          args: ["--model=hf:HuggingFaceTB/SmolLM2-135M-Instruct", "--ctx=8192", "--drain-seconds=60", "--log-format=json"]
          env:
            - name: CANDOR_API_KEY
              valueFrom:
                secretKeyRef: {name: candor, key: api-key}
          ports:
            - {name: http, containerPort: 8080}
          # candor reads the memory limit from its cgroup and plans inside it.
          resources:
            limits: {cpu: "2", memory: 2Gi}
          # Up to half an hour to download and load.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          # New requests keep arriving until the service has heard that the pod is going.
          lifecycle:
            preStop:
              exec: {command: ["sleep", "5"]}
          volumeMounts:
            - {name: models, mountPath: /models}
      volumes:
        - {name: models, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: candor
spec:
  selector: {app: candor}
  sessionAffinity: ClientIP
  ports:
    - {name: http, port: 8080, targetPort: http}
