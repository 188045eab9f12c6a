"""Gets credentials and secrets as an app would, with nothing of Bookend's, and prints them."""

import sys
from typing import Any

import boto3
import google.auth
from azure.core.exceptions import HttpResponseError
from azure.identity import ManagedIdentityCredential, WorkloadIdentityCredential
from azure.keyvault.secrets import KeyVaultSecretIdentifier, SecretClient
from google.auth.transport.requests import Request

SCOPE = "https://storage.azure.com/.default"


def google_token() -> str:
    # Given scopes, default() would ask Google's Resource Manager for the project.
    found: Any = google.auth.default()[0]
    scoped = found.with_scopes(["https://www.googleapis.com/auth/cloud-platform"])
    scoped.refresh(Request())
    return str(scoped.token)


def workload() -> WorkloadIdentityCredential:
    # Instance discovery would ask Microsoft whether it knows the stand-in.
    return WorkloadIdentityCredential(disable_instance_discovery=True)


def key_vault_secret(uri: str) -> str:
    """Gives the value, or else the codes of the refusal."""
    secret = KeyVaultSecretIdentifier(uri)
    client = SecretClient(secret.vault_url, workload())
    try:
        return str(client.get_secret(secret.name, secret.version).value)
    except HttpResponseError as refusal:
        error = refusal.error
        return str(error and f"{error.code}/{error.innererror.get('code')}")


def credential(kind: str) -> str:
    if kind.startswith("https://"):
        return key_vault_secret(kind)
    if kind == "google":
        return google_token()
    if kind == "aws":
        found = boto3.Session().get_credentials()
        return str(found and found.get_frozen_credentials().token)
    if kind == "workload":
        return workload().get_token(SCOPE).token
    return str(ManagedIdentityCredential().get_token(SCOPE).token)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        print(credential(argument))
