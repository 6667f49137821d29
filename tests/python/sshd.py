"""A real sshd, with private keys. Its logins do not see the folder `hidden`."""

import subprocess

from daemons import Daemons, free_port, is_listening, needs_namespaces, program, write


class Sshd(Daemons):
    """With `arguments`, ssh takes nodeN for that host of `namespaces`, and others for loopback."""

    def __enter__(self):
        self._server, _, keygen = map(program, ("sshd", "ssh", "ssh-keygen"))
        needs_namespaces()
        folder, self._port = self.folder, free_port()
        for name in ("host", "user", "stranger"):
            subprocess.run([keygen, "-q", "-ted25519", "-N", "", "-f", folder / name], check=True)
        server_settings = f"""
            HostKey {folder}/host
            AuthorizedKeysFile {folder}/user.pub
            PidFile none
            StrictModes no
            SetEnv HOME={folder}
        """
        client_settings = f"""
            Host node0
              HostName 10.77.0.2
            Host node1
              HostName 10.77.0.3
            Host refusing
              Port {free_port()}
            Host foreign
              IdentityFile {folder}/stranger
            Host !foreign *
              IdentityFile {folder}/user
            Host *
              HostName 127.0.0.1
              Port {self._port}
              HostKeyAlias test
              IdentitiesOnly yes
              KexAlgorithms curve25519-sha256
              UserKnownHostsFile {folder}/known
        """
        write(folder / "known", f"test {(folder / 'host.pub').read_text()}")
        self._settings = write(folder / "sshd_config", server_settings)
        self.arguments = ["-F", str(write(folder / "ssh_config", client_settings))]
        self.hidden = folder / "hidden"
        self.hidden.mkdir()
        return self

    def serve(self, address, prefix=()):
        mounts = f"mount -t tmpfs none {self.hidden} && mount -t tmpfs none /run && mkdir /run/sshd"
        start = f"{self._server} -De -f {self._settings} -oListenAddress={address}:{self._port}"
        self.start(*prefix, "unshare", "--mount", "sh", "-c", f"{mounts} && exec {start}")
        self.until(lambda: is_listening(self._port, address))
