from tests.custom_data import write_coco, write_voc  # noqa: F401 - until its importers have switched
