"""Bytes on a disk or on S3: locations, digests, Parquet files and Zarr stacks."""
