"""List the images of directories and manifests, and identify their patients."""
