# Takes the keys of production-stack's values that the tests use.
apiVersion: v2
name: stack
version: 1.0.0
