# After PaddleDetection's ppyoloe_plus_crn_s_80e_coco.yml, with half its width and smaller pictures.
use_gpu: false
use_npu: false
use_mlu: false
log_iter: 10
snapshot_epoch: 5
metric: COCO
num_classes: 3

TrainDataset:
  name: COCODataSet
  image_dir: .
  anno_path: train.json
  data_fields: [image, gt_bbox, gt_class, is_crowd]

worker_num: 0
TrainReader:
  sample_transforms:
    - Decode: {}
    - RandomDistort: {}
    - RandomExpand: {fill_value: [123.675, 116.28, 103.53], ratio: 2.0}
    - RandomCrop: {}
    - RandomFlip: {}
  batch_transforms:
    - BatchRandomResize: {target_size: [128, 160, 192], random_size: true, random_interp: true, keep_ratio: false}
    - NormalizeImage: {mean: [0., 0., 0.], std: [1., 1., 1.], norm_type: none}
    - Permute: {}
    - PadGT: {}
    - WidenClasses: {}  # See detection.py.
  batch_size: 4
  shuffle: true
  drop_last: true
  collate_batch: true

TestReader:
  sample_transforms:
    - Decode: {}
    - Resize: {target_size: [160, 160], keep_ratio: false, interp: 2}
    - NormalizeImage: {mean: [0., 0., 0.], std: [1., 1., 1.], norm_type: none}
    - Permute: {}

epoch: 5
LearningRate:
  base_lr: 0.001
  schedulers:
    - name: CosineDecay
      max_epochs: 6
    - name: LinearWarmup
      start_factor: 0.
      epochs: 1

OptimizerBuilder:
  optimizer: {type: Momentum, momentum: 0.9}
  regularizer: {type: L2, factor: 0.0005}

architecture: YOLOv3
norm_type: sync_bn
use_ema: true
ema_decay: 0.9998
ema_black_list: [proj_conv.weight]
depth_mult: 0.33
width_mult: 0.25

YOLOv3:
  backbone: CSPResNet
  neck: CustomCSPPAN
  yolo_head: PPYOLOEHead
  post_process: ~

CSPResNet:
  layers: [3, 6, 6, 3]
  channels: [64, 128, 256, 512, 1024]
  return_idx: [1, 2, 3]
  use_large_stem: true
  use_alpha: true

CustomCSPPAN:
  out_channels: [768, 384, 192]
  stage_num: 1
  block_num: 3
  act: swish
  spp: true

PPYOLOEHead:
  fpn_strides: [32, 16, 8]
  grid_cell_scale: 5.0
  grid_cell_offset: 0.5
  static_assigner_epoch: 2
  use_varifocal_loss: true
  loss_weight: {class: 1.0, iou: 2.5, dfl: 0.5}
  static_assigner: {name: ATSSAssigner, topk: 9}
  assigner: {name: TaskAlignedAssigner, topk: 13, alpha: 1.0, beta: 6.0}
  nms: {name: MultiClassNMS, nms_top_k: 1000, keep_top_k: 300, score_threshold: 0.01, nms_threshold: 0.7}
