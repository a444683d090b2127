// Starts Swagger UI, and has it show the stills and clips in replies, which by itself it would only list.

const SERVER = new URL(".", location.origin + location.pathname).href;
const PLAYER = { controls: true, loop: true, autoPlay: true, muted: true };

// Returns the blobs to show for a reply: the clip itself, or the stills that its JSON holds or names.
async function resultsIn(content, contentType, key) {
  if (content instanceof Blob) {
    return content.type === "video/mp4" ? [content] : [];
  }
  if (contentType !== "application/json" || !content.includes('"output_format"')) {
    return [];
  }
  const reply = JSON.parse(content);
  if (!["png", "jpeg", "webp"].includes(reply.output_format)) {
    return [];
  }
  const stills = reply.data.filter((item) => item.url || item.b64_json);
  return Promise.all(stills.map((item) => loadStill(item, `image/${reply.output_format}`, key)));
}

async function loadStill(item, type, key) {
  if (item.b64_json) {
    return new Blob([Uint8Array.from(atob(item.b64_json), (character) => character.charCodeAt(0))], { type });
  }
  // An <img> cannot send the key. The key goes to this page's own server, whatever host the URL names.
  const route = item.url.slice(item.url.lastIndexOf("v1/images/"));
  const reply = await fetch(SERVER + route, { headers: key ? { Authorization: `Bearer ${key}` } : {} });
  return reply.blob();
}

function showResults(ResponseBody, { React, authSelectors }) {
  return function ResponseBodyWithResults(props) {
    const [results, setResults] = React.useState([]);
    React.useEffect(() => {
      const key = authSelectors.authorized().getIn(["key", "value"]);
      const loading = resultsIn(props.content, props.contentType, key).then((blobs) =>
        blobs.map((blob) => ({ src: URL.createObjectURL(blob), tag: blob.type === "video/mp4" ? "video" : "img" })),
      );
      loading.then(setResults);
      return () => loading.then((shown) => shown.forEach(({ src }) => URL.revokeObjectURL(src)));
    }, [props.content]);
    const elements = results.map(({ src, tag }) => {
      const extras = tag === "video" ? PLAYER : { alt: "The result" };
      return React.createElement(tag, { key: src, src, className: "result", ...extras });
    });
    return React.createElement("div", null, elements, React.createElement(ResponseBody, props));
  };
}

SwaggerUIBundle({
  dom_id: "#docs",
  url: `${SERVER}openapi.json`,
  validatorUrl: null,
  deepLinking: true,
  displayRequestDuration: true,
  plugins: [{ wrapComponents: { responseBody: showResults } }],
});
