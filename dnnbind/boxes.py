"""Bounding boxes: decoding, overlap, suppression, and the records that C code reads."""

from dnnbind._ops.boxes import DETECTION_DTYPE, decode, detections, iou, nms

__all__ = ["DETECTION_DTYPE", "decode", "detections", "iou", "nms"]
