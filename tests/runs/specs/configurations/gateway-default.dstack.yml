type: gateway
backend: azure
region: westeurope
