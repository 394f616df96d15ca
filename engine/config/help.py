"""What `--help` shows of both training programs. `--help-all` is made from the config classes."""

ABOUT_DEFAULTS = """\
The defaults below are those of --preset paper on the default benchmark. Other
presets have others, and a run that starts from a checkpoint inherits from it.
A run's config.json holds the settings that it used."""

_TRAINING = """\
  --preset NAME       paper (for GPUs), laptop (for a CPU; the default on your
                      own dataset) or tiny (the default on scenes)
  --epochs X          passes over the images, in place of the preset's
  --batch-size N      images in a step, over all processes
  --lr X              the peak learning rate
  --short-side N      the size of the images, in training and in testing
  --seed N            seeds the weights, the data order and the augmentation
  --max-steps N       cut each stage short, for a trial
  --max-images N      use only so many images of each list, for a trial
  --device NAME       cpu, cuda, cuda:1 and so on; a GPU if there is one
  --device-batch N    images on a device at once; lower it if memory runs out

--help-all lists every flag.
"""

OPEN_WORLD_SUMMARY = f"""\
common flags:
  --benchmark NAME    mowod, sowod, scenes, or the path of your own dataset
  --data DIR          the folder that holds VOCdevkit/ and coco/
  --download          fetch the VOC and COCO archives that are missing
  --task N            the task to train; it starts from task N-1 in --output
  --teach PATH        add this dataset's new classes to --checkpoint
  --eval              evaluate the trained tasks, and print their table
  --checkpoint PATH   the task's folder or .pth file to start from or evaluate
  --output DIR        the run's folder, in place of runs/<benchmark>/<method>
  --method NAME       o1o (the default), prob or plain
{_TRAINING}"""

OOD_SUMMARY = f"""\
common flags:
  --benchmark NAME    voc, bdd, scenes, or the path of your own dataset
                      iOD: voc-10+10, voc-15+5, voc-19+1, scenes-6+4
                      OCA: coco-open-vocabulary, scenes-open-vocabulary
  --ood-sets SET ...  coco, openimages, COCO-format files or folders of images
  --data DIR          the folder that holds VOCdevkit/, coco/ and the rest
  --download          fetch the VOC and COCO archives that are missing
  --eval              evaluate every run under --output, and print their table
  --checkpoint PATH   the run to start from or evaluate
  --output DIR        the run's folder, in place of runs/<benchmark>/<method>
  --method NAME       sr_vae (the default), vos, generalized_odin, csi, gan, or
                      plain, which reports every post-hoc score
{_TRAINING}"""
