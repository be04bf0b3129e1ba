from tests.standins.clouds.kubernetes.cloud import KubernetesCloud

__all__ = ["KubernetesCloud"]
