"""Trains an EAGLE-3 head for any target, and gives other trainers the target's hidden states."""

from autodeploy.train.pipeline import TrainingResult, train_head
from autodeploy.train.target.model import Eagle3TargetModel, Eagle3TargetOutput

__all__ = ["Eagle3TargetModel", "Eagle3TargetOutput", "TrainingResult", "train_head"]
