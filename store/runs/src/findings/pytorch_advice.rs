//! The advice for a recorded PyTorch job, which has no kernel to inspect, rewind or recover it.

use super::stalls::sigkill_hint;
use super::{Finding, Kind};

const FIND_THE_OPERATION: &str = "torch.autograd.set_detect_anomaly(True) names the operation that makes a NaN.";

/// Returns `None` where the usual advice fits PyTorch too.
pub(super) fn for_finding(finding: &Finding) -> Option<String> {
    let step = finding.steps[0];
    Some(match finding.kind {
        Kind::BadBatch => {
            format!(
                "Look at the inputs and the targets of that rank in step {step}. If they are sound, the model's own \
                 arithmetic has failed on them."
            )
        }
        Kind::Diverged if !finding.advice.contains(":rewind") => {
            format!("Look at the inputs of step {step}. {FIND_THE_OPERATION}")
        }
        Kind::Diverged => format!(
            "Resume from a checkpoint from before step {}. Unless an earlier finding names the cause, lower the \
             learning rate or call clip_grad_norm_.",
            step.saturating_sub(1).max(1)
        ),
        Kind::ScaleCollapse => {
            format!(
                "A smaller scale does not cure these overflows. If values are too large for f16, use bf16. {FIND_THE_OPERATION}"
            )
        }
        Kind::NanGradient | Kind::NoUpdates => {
            format!("Look for an operation that has no finite slope there, such as sqrt at 0. {FIND_THE_OPERATION}")
        }
        Kind::Underflow => "Use a GradScaler, or raise its init_scale, or use bf16.".to_owned(),
        Kind::InputBound => "Give the DataLoader more num_workers, or prepare the data before training.".to_owned(),
        Kind::ReplicaDrift => "Look for code that changes a weight on some ranks only, for a forward pass through \
                               ddp.module, and for an optimizer step under no_sync()."
            .to_owned(),
        Kind::RankLost => {
            format!("Mend the cause, and resume from the last checkpoint.{}", sigkill_hint(&finding.evidence))
        }
        Kind::Hang => "See what that rank is doing. Every rank must make the same calls in the same order.".to_owned(),
        _ => return None,
    })
}
