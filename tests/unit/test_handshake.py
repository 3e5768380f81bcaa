"""The handshake, between a real acceptor and clients that bend it."""

import socket
import threading
from dataclasses import replace

import pytest

from trampoline.coordinator.acceptor import Acceptor
from trampoline.protocol import handshake
from trampoline.protocol.channel import Channel
from trampoline.rendezvous.endpoint import Location
from trampoline.rendezvous.secret import Keyring, SecretSource
from trampoline.system import network
from trampoline.system.loop import Loop


@pytest.fixture
def port():
    loop, is_over = Loop(), threading.Event()

    def stop_if_over():
        loop.stop() if is_over.is_set() else loop.after(0.01, stop_if_over)

    with network.listen(0, private=True) as listener:
        location = Location("key", True, (), is_direct=True)
        Acceptor(loop, listener, location, Keyring(SecretSource("right")), lambda connection, _: connection.close())
        stop_if_over()
        thread = threading.Thread(target=loop.run)
        thread.start()
        yield network.port_of(listener)
        is_over.set()
        thread.join()


def call(port, answer):
    """Returns the greeting, the proof that `answer` makes of it, and the verdict."""
    with socket.create_connection((network.LOOPBACK, port), timeout=10) as connection:
        channel = Channel(connection)
        greeting = channel.receive_one()
        channel.send(proof := answer(greeting))
        return greeting, proof, channel.receive_one()


def test_any_of_a_clients_secrets_will_do(port):
    secrets = ["other", "right"]
    greeting, proof, verdict = call(port, lambda greeting: handshake.prove(greeting, secrets, network.LOOPBACK, port))
    assert handshake.is_genuine(verdict, greeting, proof, secrets)
    assert not handshake.is_genuine(handshake.Welcome(proof.macs[1]), greeting, proof, secrets)  # its own, reflected
    assert call(port, lambda _: proof)[2] == handshake.Denied()  # replayed


@pytest.mark.parametrize("secrets", [[], [""], ["wrong"]])
def test_a_wrong_secret(port, secrets):
    assert (
        call(port, lambda greeting: handshake.prove(greeting, secrets, network.LOOPBACK, port))[2] == handshake.Denied()
    )


@pytest.mark.parametrize("is_rewritten", [False, True])
@pytest.mark.parametrize("address, offset", [(network.LOOPBACK, 1), ("10.77.0.13", 0)])
def test_a_proof_that_was_meant_for_a_relay(port, address, offset, is_rewritten):
    def answer(greeting):
        proof = handshake.prove(greeting, ["right"], address, port + offset)
        return replace(proof, address=network.LOOPBACK, port=port) if is_rewritten else proof

    assert call(port, answer)[2] == handshake.Denied()
