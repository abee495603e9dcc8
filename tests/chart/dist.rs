//! What `make dist` writes. `make test-nodes` runs it.

use std::io::Read;
use std::path::Path;

use aws_lc_rs::digest::{SHA256, digest};
use data_encoding::HEXLOWER;
use serde_json::{Value, json};

use crate::sandbox::process::scratch;
use crate::sandbox::{Output, Run, holdfast_binary, repository};

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn dist(binary: &Path, out: &Path) -> Output {
    Run::new(repository("packaging/dist.sh"), &[binary.to_str().unwrap(), out.to_str().unwrap()]).run()
}

fn sha256(bytes: &[u8]) -> String {
    format!("sha256:{}", HEXLOWER.encode(digest(&SHA256, bytes).as_ref()))
}

/// The image configuration that the Dockerfile's last stage describes.
fn described_by_the_dockerfile() -> Value {
    let text = std::fs::read_to_string(repository("Dockerfile")).unwrap().replace("\\\n", "");
    assert!(text.contains("packaging/root.sh target/release/holdfast /image\n"));
    let mut config = json!({});
    for line in text.split_once("FROM scratch\nCOPY --from=build /image /\n").unwrap().1.lines() {
        let (instruction, rest) = line.split_once(' ').unwrap();
        let words = shlex::split(rest).unwrap();
        let (key, value) = match instruction {
            "LABEL" => ("Labels", words.iter().map(|word| word.split_once('=').unwrap()).collect()),
            "EXPOSE" => ("ExposedPorts", words.iter().map(|port| (format!("{port}/tcp"), json!({}))).collect()),
            "ENV" => ("Env", json!(words)),
            "USER" => ("User", json!(rest)),
            "ENTRYPOINT" => ("Entrypoint", serde_json::from_str(rest).unwrap()),
            "CMD" => ("Cmd", serde_json::from_str(rest).unwrap()),
            _ => panic!("dist.sh has nothing like {line}"),
        };
        config[key] = value;
    }
    config
}

#[test]
fn dist_has_the_dockerfiles_image_the_chart_the_command_and_their_checksums() {
    let scratch = scratch();
    let out = scratch.path().join("it's here");
    dist(&holdfast_binary(), &out).ok();
    let sh = |line: &str| Run::new("sh", &["-c", line]).dir(&out).run().ok();

    let checked = sh("sha256sum --check SHA256SUMS | LC_ALL=C sort");
    assert_eq!(
        checked,
        format!("holdfast-{VERSION}.tgz: OK\nholdfast-image.tar: OK\nholdfast: OK\nkubectl-holdfast: OK\n")
    );
    assert_eq!(sh("PATH=$PWD:$PATH kubectl holdfast --version"), format!("holdfast {VERSION}\n"));
    assert!(sh("helm template holdfast-*.tgz --kube-version=1.34.3").contains(&format!("\"holdfast:{VERSION}\"")));

    sh("tar -xf holdfast-image.tar");
    let path = |descriptor: &Value| format!("blobs/{}", descriptor["digest"].as_str().unwrap().replace(':', "/"));
    let blob = |descriptor: &Value| {
        let bytes = std::fs::read(out.join(path(descriptor))).unwrap();
        assert_eq!((&descriptor["digest"], &descriptor["size"]), (&json!(sha256(&bytes)), &json!(bytes.len())));
        bytes
    };
    let parse = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).unwrap();
    let manifest = parse(&blob(&parse(sh("cat index.json").as_bytes())["manifests"][0]));
    let (config, layer) = (parse(&blob(&manifest["config"])), &manifest["layers"][0]);
    assert_eq!(config["config"], described_by_the_dockerfile());

    let mut files = Vec::new();
    flate2::read::GzDecoder::new(&blob(layer)[..]).read_to_end(&mut files).unwrap();
    assert_eq!(config["rootfs"]["diff_ids"], json!([sha256(&files)]));
    let listing = sh(&format!("tar -tzf {}", path(layer)));
    for file in ["usr/local/bin/holdfast", "licenses/LICENSE", "etc/ssl/certs/ca-certificates.crt"] {
        assert!(listing.lines().any(|line| line == file), "{listing}");
    }

    let tags = [format!("holdfast:{VERSION}")];
    let for_docker = json!([{"Config": path(&manifest["config"]), "RepoTags": tags, "Layers": [path(layer)]}]);
    assert_eq!(parse(sh("cat manifest.json").as_bytes()), for_docker);
}

#[test]
fn dist_refuses_a_binary_that_is_not_this_holdfast() {
    let scratch = scratch();
    let out = scratch.path().join("dist");
    for binary in ["/bin/true", "/no/such/file"] {
        let complaint = dist(Path::new(binary), &out).failed();
        assert!(complaint.contains(&format!("{binary} is not holdfast {VERSION}")), "{complaint}");
    }
    assert!(!out.exists());
}

#[test]
fn make_image_passes_build_flags_on() {
    let args = ["--dry-run", "image", "CARGO_FLAGS=--no-default-features", "DOCKER_FLAGS=--platform=linux/arm64"];
    let command = shlex::split(&Run::new("make", &args).dir(&repository("")).run().ok()).unwrap().join(" ");
    assert!(command.contains("--build-arg CARGO_FLAGS=--no-default-features --platform=linux/arm64"), "{command}");
}
