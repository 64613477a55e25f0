"""Files, folders and object storage, in and out."""
