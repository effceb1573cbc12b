"""The backend on DynamoDB, SQS and S3."""

from queuety_core.adapters.aws.backend import AwsBackend

__all__ = ["AwsBackend"]
