"""A reader works out the features of its part of the shards, for each trainer that connects."""

import json
import os
import socket

from model import SHARED, features, load

index, readers = int(os.environ["HOSTLER_ROLE_INDEX"]), len(os.environ["HOSTLER_ADDRESSES_READER"].split(","))
shards = sorted(SHARED.glob("shard-*.json"))[index::readers]
with socket.create_server(("", int(os.environ["HOSTLER_PORT"]))) as server:
    while True:  # Hostler stops it when the trainer has ended
        with server.accept()[0] as connection:
            rows = [(features(x, y), label) for shard in shards for x, y, label in load(shard)]
            connection.sendall(json.dumps(rows).encode())
