apiVersion: tidelane.dev/v1alpha1
kind: Grant
metadata: {name: serving}
spec: {to: [prod@kubernetes], online: true}
