"""An MCP server that the SDK guards with bearer tokens, and a small authorization server, on one loopback port."""

import secrets
import socket
import threading
from contextlib import contextmanager

import uvicorn
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.mcpserver import MCPServer
from starlette.responses import JSONResponse

SECRET = "s3cret+of/the:client"


class OAuthShop:
    def __init__(self, issuer):
        self.issuer = issuer
        self.url = f"{issuer}/mcp"
        self.secret = SECRET
        self.issued = []
        self.valid = {}
        self.notes = []

    async def verify_token(self, token):
        return self.valid.get(token)

    def app(self):
        auth = AuthSettings(
            issuer_url=self.issuer,
            resource_server_url=self.url,
            required_scopes=["notes"],
            validate_token_resource=True,
        )
        server = MCPServer("shop", token_verifier=self, auth=auth)

        @server.tool()
        def note(text: str) -> str:
            self.notes.append(text)
            return "noted"

        server.custom_route("/.well-known/oauth-authorization-server", ["GET"])(self._metadata)
        server.custom_route("/token", ["POST"])(self._token)
        return server.streamable_http_app()

    async def _metadata(self, request):
        methods = {"token_endpoint_auth_methods_supported": ["client_secret_post"]}
        return JSONResponse({"issuer": self.issuer, "token_endpoint": f"{self.issuer}/token"} | methods)

    async def _token(self, request):
        form = dict(await request.form())
        wanted = {"grant_type": "client_credentials", "client_id": "memplane", "client_secret": self.secret}
        if not wanted.items() <= form.items():  # As careless servers do, it quotes what it was sent.
            return JSONResponse({"error": "invalid_client", "error_description": str(form)}, 401)
        token = secrets.token_hex(16)
        self.issued.append(token)
        scopes = form.get("scope", "").split()
        self.valid[token] = AccessToken(token=token, client_id="memplane", scopes=scopes, resource=form["resource"])
        return JSONResponse({"access_token": token, "token_type": "Bearer", "expires_in": 3600})


@contextmanager
def oauth_shop():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        shop = OAuthShop(f"http://127.0.0.1:{listener.getsockname()[1]}")
        server = uvicorn.Server(uvicorn.Config(shop.app(), log_config=None, timeout_graceful_shutdown=1))
        serving = threading.Thread(target=server.run, args=([listener],))
        serving.start()
        try:
            yield shop
        finally:
            server.should_exit = True
            serving.join()
