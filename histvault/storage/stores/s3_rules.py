"""What an S3 bucket's configuration does to a store. minio's own parser drops parts of a rule."""

from collections.abc import Callable, Iterator
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from histvault.storage.stores.base import BucketRules, LifecycleRule

# The classes whose objects must be restored before they can be read.
_COLD = ("GLACIER", "DEEP_ARCHIVE")


def read_bucket_rules(configuration: Callable[[str], bytes], prefix: str) -> BucketRules:
    """`configuration` gives the XML of a subresource. Raises ValueError if that is none."""
    try:
        versioning, lock, lifecycle = (
            ElementTree.fromstring(configuration(name))
            for name in ("versioning", "object-lock", "lifecycle")
        )
    except ElementTree.ParseError as error:
        raise ValueError(f"the reply is not S3's: {error}") from None
    return BucketRules(
        keeps_versions=bool(versioning.findtext("{*}Status")),
        locks_objects=lock.find(".//{*}DefaultRetention") is not None,
        lifecycle=[each for rule in lifecycle.findall("{*}Rule") for each in _harm(rule, prefix)],
    )


def _harm(rule: Element, own_prefix: str) -> Iterator[LifecycleRule]:
    name, prefix = rule.findtext("{*}ID", ""), rule.findtext(".//{*}Prefix", "")
    overlaps = prefix.startswith(own_prefix) or own_prefix.startswith(prefix)
    # histvault tags nothing.
    if rule.findtext("{*}Status") != "Enabled" or rule.findall(".//{*}Tag") or not overlaps:
        return
    within = prefix[len(own_prefix) :]
    if rule.findtext("{*}Expiration/{*}Days") or rule.findtext("{*}Expiration/{*}Date"):
        yield LifecycleRule(name, within, "deletes objects")
    for storage_class in rule.findall("{*}Transition/{*}StorageClass"):
        if storage_class.text in _COLD:
            yield LifecycleRule(name, within, f"moves objects to {storage_class.text}")
