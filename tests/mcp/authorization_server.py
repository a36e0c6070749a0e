"""An MCP server that wants OAuth, with its own authorization server, on loopback and in a thread."""

import base64
import hashlib
import json
import secrets
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

RESULTS = {
    "initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "private", "version": "1"},
    },
    "tools/list": {"tools": [{"name": "whoami", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": "Ada"}]},
}


class Site(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.access_tokens = set()
        self.refresh_tokens = set()
        self.issued = []  # every secret
        self.authorizations = {}  # the query of each, by its code
        self.grants = []
        self.registrations = 0
        self.user_agrees = True
        self.wants_more_scope = False

    def issue(self, into):
        self.issued.append(secrets.token_hex(16))
        into.add(self.issued[-1])
        return self.issued[-1]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=None, **headers):
        data = b"" if body is None else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(data),
            **headers,
        }.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        site = self.server
        url = urlsplit(self.path)
        if url.path.startswith("/.well-known/oauth-protected-resource"):
            self.reply(200, {"resource": f"{site.url}/mcp", "authorization_servers": [site.url]})
        elif url.path == "/.well-known/oauth-authorization-server":
            metadata = {
                f"{name}_endpoint": f"{site.url}/{name}"
                for name in ("authorization", "token", "registration")
            }
            metadata |= {"issuer": site.url, "response_types_supported": ["code"]}
            self.reply(200, metadata | {"code_challenge_methods_supported": ["S256"]})
        elif url.path == "/authorization":
            query = dict(parse_qsl(url.query))
            code = site.issue(set())
            site.authorizations[code] = query
            outcome = {"code": code} if site.user_agrees else {"error": "access_denied"}
            self.reply(
                302, Location=f"{query['redirect_uri']}?{urlencode({**outcome, 'state': query['state']})}"
            )
        else:
            self.reply(405)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        if self.path == "/registration":
            self.server.registrations += 1
            self.reply(201, {**json.loads(body), "client_id": "registered"})
        elif self.path == "/token":
            self.grant(dict(parse_qsl(body)))
        elif self.headers.get("Authorization", "").removeprefix("Bearer ") not in self.server.access_tokens:
            metadata = f"{self.server.url}/.well-known/oauth-protected-resource/mcp"
            self.reply(401, WWW_Authenticate=f'Bearer resource_metadata="{metadata}"')
        elif "id" not in (request := json.loads(body)):
            self.reply(202)
        elif request["method"] == "tools/call" and self.server.wants_more_scope:
            self.reply(403, WWW_Authenticate='Bearer error="insufficient_scope", scope="admin"')
        elif request["method"] in RESULTS:
            self.reply(200, {"jsonrpc": "2.0", "id": request["id"], "result": RESULTS[request["method"]]})
        else:
            self.reply(400)

    def grant(self, form):
        site = self.server
        credentials = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic "))
        site.grants.append({**form, "credentials": credentials})
        if form["grant_type"] == "refresh_token":
            is_valid = form["refresh_token"] in site.refresh_tokens
            site.refresh_tokens.discard(form["refresh_token"])
        else:
            digest = hashlib.sha256(form["code_verifier"].encode()).digest()
            challenge = base64.urlsafe_b64encode(digest).decode().rstrip("=")
            is_valid = site.authorizations[form["code"]]["code_challenge"] == challenge
        if is_valid:
            tokens = {
                "access_token": site.issue(site.access_tokens),
                "refresh_token": site.issue(site.refresh_tokens),
            }
            self.reply(200, {**tokens, "token_type": "Bearer", "expires_in": 3600})
        else:
            self.reply(
                400,
                {"error": "invalid_grant", "error_description": f"{form.get('refresh_token')} is revoked"},
            )


@contextmanager
def open_site():
    with Site() as site:
        thread = threading.Thread(target=site.serve_forever, args=[0.01])
        thread.start()
        try:
            yield site
        finally:
            site.shutdown()
            thread.join()
