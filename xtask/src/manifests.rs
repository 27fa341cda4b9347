//! Validates the files in `deploy/` with a real kube-apiserver on loopback, and with Compose.

use std::{
    fs,
    net::TcpListener,
    path::PathBuf,
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Result, ensure};
use tempfile::TempDir;

use crate::{
    packages,
    shell::{Run, Server, workspace},
};

struct Cluster {
    tools: PathBuf,
    scratch: TempDir,
    port: u16,
}

fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

impl Cluster {
    fn tool(&self, name: &str, arguments: &str) -> Command {
        let mut command = Command::new(self.tools.join(name));
        command.args(arguments.split_whitespace()).current_dir(&self.scratch);
        command
    }

    fn serve(&self, name: &str, arguments: &str) -> Result<Server> {
        let mut command = self.tool(name, arguments);
        Ok(Server(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?))
    }

    fn kubectl(&self, arguments: &str) -> Command {
        let server = format!(
            "--server=https://127.0.0.1:{} --token=test --insecure-skip-tls-verify",
            self.port
        );
        self.tool(
            "kubectl",
            &format!("--kubeconfig=/dev/null --cache-dir=cache {server} {arguments}"),
        )
    }

    fn start(&self) -> Result<[Server; 2]> {
        let [clients, peers] =
            [free_port()?, free_port()?].map(|port| format!("http://127.0.0.1:{port}"));
        let store = self.serve("etcd", &format!(
            "--listen-client-urls={clients} --advertise-client-urls={clients} --listen-peer-urls={peers} \
             --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}"
        ))?;
        fs::write(self.scratch.path().join("tokens"), "test,admin,1,system:masters\n")?;
        Command::new("openssl").args(["genrsa", "-out", "key"]).current_dir(&self.scratch).run()?;
        let api = self.serve("kube-apiserver", &format!(
            "--etcd-servers={clients} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={} \
             --endpoint-reconciler-type=none --cert-dir=certs --token-auth-file=tokens --service-account-issuer=test \
             --service-account-key-file=key --service-account-signing-key-file=key \
             --service-cluster-ip-range=10.0.0.0/24 --disable-admission-plugins=ServiceAccount",
            self.port
        ))?;
        let ready = (0..120).any(|_| {
            std::thread::sleep(Duration::from_millis(500));
            self.kubectl("get namespace default").output().is_ok_and(|it| it.status.success())
        });
        ensure!(ready, "kube-apiserver did not start");
        Ok([api, store])
    }
}

pub fn check() -> Result<()> {
    packages::install("openssl")?;
    let tools = packages::from_conda(
        "kubernetes",
        "kubernetes-server kubernetes-client etcd docker-compose",
    )?;
    let cluster = Cluster { tools, scratch: TempDir::new()?, port: free_port()? };
    Command::new("cp")
        .arg("-r")
        .arg(workspace().join("deploy/."))
        .arg(cluster.scratch.path())
        .run()?;
    cluster.tool("docker-compose", "--file compose.yaml config --quiet").run()?;
    let _servers = cluster.start()?;
    for line in [
        "create namespace tracer",
        "label namespace tracer pod-security.kubernetes.io/enforce=privileged",
        "apply --dry-run=server --validate=strict --warnings-as-errors --filename kubernetes/sidecar.yaml",
        "apply --dry-run=server --validate=strict --warnings-as-errors --filename kubernetes/daemonset.yaml",
        "apply --filename kubernetes/sidecar.yaml",
        "patch deployment app --dry-run=server --warnings-as-errors --patch-file kubernetes/sidecar-gate.yaml",
        // The recipe of docs/containers.md, on a pod that no node will ever run.
        "run app --image=app",
        "debug app --target=app --container=tracer --image=tracer --profile=general \
         --custom=kubernetes/debug-profile.json --stdin --attach=false -- /tracer report -",
    ] {
        cluster.kubectl(line).run()?;
    }
    let added =
        cluster.kubectl("get pod app --output=jsonpath={.spec.ephemeralContainers}").read()?;
    ensure!(added.contains("SYS_ADMIN"), "the debug container lacks its capabilities: {added}");
    println!("all accepted");
    Ok(())
}
