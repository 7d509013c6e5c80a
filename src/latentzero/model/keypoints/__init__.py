"""The encoder of large images: keypoints for objects, and principal components for the whole scene."""
