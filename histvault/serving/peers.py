"""Which account of this machine is at the other end of a loopback connection. Linux only."""

import os
import socket
import struct

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ANY_STATE, _ANY_COOKIE = 0xFFFFFFFF, b"\xff" * 8
_HEADER, _REPLY = struct.Struct("=IHHII"), struct.Struct("=4x4s44x12xII")

Address = tuple[str, int]


def can_tell_accounts() -> bool:
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as client,
    ):
        return is_own_account(client.getsockname(), client.getpeername())


def is_own_account(peer: Address, server: Address) -> bool:
    """Root counts too, since it can read the store anyway."""
    try:
        return _account_of(peer, server) in (os.getuid(), 0)
    except (OSError, AttributeError, ValueError, struct.error):
        return False


def family_of(host: str) -> int:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _account_of(peer: Address, server: Address) -> int | None:
    ports = struct.pack("!HH", peer[1], server[1])
    request = struct.pack(
        "=BB2xI4s16s16s4x8s",
        family_of(peer[0]),
        socket.IPPROTO_TCP,
        _ANY_STATE,
        ports,
        *(socket.inet_pton(family_of(host), host) for host, _ in (peer, server)),
        _ANY_COOKIE,
    )
    header = _HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(header + request)
        reply = kernel.recv(8192)
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    found_ports, uid, inode = _REPLY.unpack_from(reply, _HEADER.size)
    # The kernel may answer with a listener, and calls a socket that its owner has closed root's.
    return int(uid) if inode and found_ports == ports else None
