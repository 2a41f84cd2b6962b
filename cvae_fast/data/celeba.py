"""What is particular to CelebA's files (Liu et al., 2015)."""

import re
from collections.abc import Iterable

ALIGNED = (218, 178)  # height and width
FACE = (slice(35, 183), slice(15, 163))
FACE_SIZE = (148, 148)
ATTRIBUTES_FILE, PARTITION_FILE = "list_attr_celeba.txt", "list_eval_partition"
OTHER_FILES = (PARTITION_FILE, "list_bbox", "list_landmarks")
_NAME = re.compile(r"(^|/)(img_align_|list_attr_)?celeba", re.IGNORECASE)
_ATTRIBUTES = """
    5_o_clock_shadow arched_eyebrows attractive bags_under_eyes bald bangs big_lips big_nose black_hair blond_hair
    blurry brown_hair bushy_eyebrows chubby double_chin eyeglasses goatee gray_hair heavy_makeup high_cheekbones male
    mouth_slightly_open mustache narrow_eyes no_beard oval_face pale_skin pointy_nose receding_hairline rosy_cheeks
    sideburns smiling straight_hair wavy_hair wearing_earrings wearing_hat wearing_lipstick wearing_necklace
    wearing_necktie young
"""


def is_celeba(places: Iterable[str], columns: Iterable[object]) -> bool:
    """By the name of a file or folder, or by two of its attributes among the sheet's columns."""
    attributes = {*_ATTRIBUTES.split()} & {str(column).lower() for column in columns}
    return len(attributes) >= 2 or any(map(_NAME.search, places))
