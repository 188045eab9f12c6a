"""Gets credentials as an app would, with nothing of Bookend's, and prints them."""

import sys

import boto3
from azure.identity import ManagedIdentityCredential, WorkloadIdentityCredential

SCOPE = "https://storage.azure.com/.default"


def credential(kind: str) -> str:
    if kind == "aws":
        found = boto3.Session().get_credentials()
        return str(found and found.get_frozen_credentials().token)
    if kind == "workload":
        # Instance discovery would ask Microsoft whether it knows the stand-in.
        workload = WorkloadIdentityCredential(disable_instance_discovery=True)
        return workload.get_token(SCOPE).token
    return str(ManagedIdentityCredential().get_token(SCOPE).token)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        print(credential(argument))
