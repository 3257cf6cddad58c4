# Runs examples/service.rs. Put that program into an image as its entry point, in the exec form so
# that it gets SIGTERM itself, and name the image below. Then:
#
#   kubectl create secret generic shop-rabbitmq --from-literal=url=amqp://user:password@rabbitmq:5672
#   kubectl apply -f kubernetes.yaml
#
# Each time follows from the three timeouts under `env`, which are set to their defaults. If you
# change one of those, work the sums in the comments out again.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      # An old pod stops only once a new one has subscribed to its queues.
      maxUnavailable: 0
  selector:
    matchLabels:
      app: shop
  template:
    metadata:
      labels:
        app: shop
    spec:
      # 4 s of preStop + the bound of 20 s + 7 s to abort handlers, await the last confirms and close.
      terminationGracePeriodSeconds: 31
      containers:
        - name: shop
          image: shop:1.0.0
          args: ["0.0.0.0:8080"]
          ports:
            - name: http
              containerPort: 8080
          env:
            - name: ACEMQ_URL
              valueFrom:
                secretKeyRef:
                  name: shop-rabbitmq
                  key: url
            # The bound. It includes the example's lead time of 1 s, and its handlers' timeout of 10 s fits in the rest.
            - name: ACEMQ_CONSUMER__SHUTDOWN_TIMEOUT
              value: "20"
            - name: ACEMQ_CONNECTION_TIMEOUT
              value: "10"
            - name: ACEMQ_HEALTH__TIMEOUT
              value: "5"
          lifecycle:
            preStop:
              # With the lead time, load balancers get 5 s to stop sending requests. This needs Kubernetes 1.30.
              sleep:
                seconds: 4
          # The port opens once the example has connected and declared its queues. Each of its two connections
          # is tried for 10 s, and the last try may take 10 s more: 40 s in all. That leaves 20 s for declaring.
          # With ACEMQ_PASSWORD_FILE, add ACEMQ_LOGIN_WAIT (120 s), for which a refused login is tried again.
          startupProbe:
            httpGet:
              path: /livez
              port: http
            periodSeconds: 2
            failureThreshold: 31
          # /readyz answers within the health timeout of 5 s, even if the broker is silent. This allows 1 s more.
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            timeoutSeconds: 6
            periodSeconds: 10
            failureThreshold: 2
          # /livez never asks the broker, so an outage restarts no pod. A consumer that fails starts a drain, which
          # closes the port and can take 27 s. Four failures span 30 s, so this probe never cuts that drain short.
          livenessProbe:
            httpGet:
              path: /livez
              port: http
            timeoutSeconds: 6
            periodSeconds: 10
            failureThreshold: 4
---
apiVersion: v1
kind: Service
metadata:
  name: shop
spec:
  selector:
    app: shop
  ports:
    # This port also serves the probes and /metrics, without authentication. Route only /orders to it from outside.
    - name: http
      port: 80
      targetPort: http
