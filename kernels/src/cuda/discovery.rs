//! Finding the cards, or telling a machine that has none from one whose card cannot be used.

use std::path::Path;
use std::{env, fs};

use super::driver::{self, StartFailure};
use super::gpu::Gpu;
use super::modules::{LEAST_CAPABILITY, LEAST_CUDA};

/// Why no card is used.
#[derive(Debug, thiserror::Error)]
pub enum NoGpu {
    #[error("{0}")]
    Absent(String),
    /// There is a card. The text ends with the remedy.
    #[error("{0}")]
    Unusable(String),
}

/// The cards that candor can run on, at least one.
pub fn gpus() -> Result<Vec<Gpu>, NoGpu> {
    let hidden = env::var_os("CUDA_VISIBLE_DEVICES").is_some();
    let present = || !hidden && has_nvidia_card(Path::new("/sys/bus/pci/devices"));
    let ((major, minor), cards) = driver::start().map_err(|failure| explain(failure, present()))?;
    if major < LEAST_CUDA {
        return Err(NoGpu::Unusable(format!(
            "the NVIDIA driver is too old: it runs CUDA {major}.{minor}, and candor needs {LEAST_CUDA}; update it to \
             version 525 or later"
        )));
    }
    let (mut gpus, mut faults) = (Vec::new(), Vec::new());
    for card in cards {
        let name = format!("cuda{} ({})", card.ordinal, card.model);
        if card.capability < LEAST_CAPABILITY {
            let capability = card.dotted_capability();
            faults
                .push(format!("{name}: its compute capability of {capability} is too old; use a card of 7.5 or later"));
            continue;
        }
        match Gpu::open(card, major) {
            Ok(gpu) => gpus.push(gpu),
            Err(error) => faults.push(format!("{name}: {error}; stop the programs that nvidia-smi shows on it")),
        }
    }
    match (gpus.is_empty(), faults.is_empty()) {
        (true, true) => return Err(NoGpu::Absent("the NVIDIA driver has no GPU to offer".into())),
        (true, false) => return Err(NoGpu::Unusable(faults.join(". "))),
        _ => faults.iter().for_each(|fault| tracing::warn!("not using {fault}")),
    }
    Ok(gpus)
}

fn explain(failure: StartFailure, present: bool) -> NoGpu {
    let install = "install NVIDIA's driver, version 525 or later, or start the container with --gpus all";
    let (cause, remedy) = match failure {
        StartFailure::NoLibrary => ("no NVIDIA driver is installed (libcuda was not found)".to_owned(), install),
        StartFailure::Stub => (
            "the libcuda that was found is the CUDA toolkit's stub, and no driver".to_owned(),
            "take the toolkit's stubs folder off LD_LIBRARY_PATH",
        ),
        StartFailure::NoDevice(error) => (format!("the NVIDIA driver has no GPU to offer: {error}"), install),
        StartFailure::Other(error) => {
            let remedy = "if it was just updated, reboot, and otherwise see what nvidia-smi says";
            return NoGpu::Unusable(format!("the NVIDIA driver does not start: {error}; {remedy}"));
        }
    };
    match present {
        true => NoGpu::Unusable(format!("this machine has an NVIDIA card, but {cause}; {remedy}")),
        false => NoGpu::Absent(cause),
    }
}

/// Whether Linux lists a display controller of NVIDIA's on the PCI bus, which it does with or without a driver.
fn has_nvidia_card(devices: &Path) -> bool {
    fs::read_dir(devices).into_iter().flatten().flatten().any(|device| {
        let read = |name| fs::read_to_string(device.path().join(name)).unwrap_or_default();
        read("vendor").trim() == "0x10de" && read("class").starts_with("0x03")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_with_no_driver_is_told_from_no_card() {
        let bus = tempfile::tempdir().unwrap();
        // Intel's graphics, NVIDIA's audio, and NVIDIA's 3D controller.
        for (vendor, class, found) in [("8086", "030000", false), ("10de", "040300", false), ("10de", "030200", true)] {
            let device = bus.path().join(format!("{vendor}{class}"));
            fs::create_dir(&device).unwrap();
            fs::write(device.join("vendor"), format!("0x{vendor}\n")).unwrap();
            fs::write(device.join("class"), format!("0x{class}\n")).unwrap();
            match explain(StartFailure::NoLibrary, has_nvidia_card(bus.path())) {
                NoGpu::Unusable(text) => assert!(found && text.ends_with("--gpus all"), "{text}"),
                NoGpu::Absent(text) => assert!(!found, "{text}"),
            }
        }
    }

    #[test]
    fn a_stub_that_hides_the_driver_has_its_own_remedy() {
        assert!(explain(StartFailure::Stub, true).to_string().ends_with("off LD_LIBRARY_PATH"));
    }
}
