// The storage back ends of Nydus's configuration, in Lazuli's terms.
import { resolve } from "node:path";
import { LazuliError } from "../../errors.js";
import type { AccessOptions, Backend, Credentials } from "../../oci/types.js";
import { jsonSection, Section } from "./section.js";

const READERS = { registry, localfs, s3, "http-proxy": httpProxy };

/** Reads the back end that `parent.type` names, from the key `settingsKey` or else the key of that name. */
export function readBackend(parent: Section, settingsKey?: string): Backend {
  const type = parent.choice("type", Object.keys(READERS) as Backend["type"][]);
  if (!type) throw parent.error("type", "is missing");
  return READERS[type](parent.section(settingsKey ?? type));
}

/** A back end as the flags `--backend-type` and `--backend-config` give it. `source` names the JSON in messages. */
export function parseBackend(type: string, json: string, source: string): Backend {
  const known = new Section({ "backend-type": type }, source);
  const choice = known.choice("backend-type", Object.keys(READERS) as Backend["type"][]);
  if (!choice) throw known.error("backend-type", "is missing");
  return READERS[choice](jsonSection(json, source));
}

/** Decodes Nydus's `auth`: base64 of `user:password`. */
export function decodeAuth(auth: string, what: string): Credentials {
  const text = Buffer.from(auth, "base64").toString();
  const colon = text.indexOf(":");
  if (colon < 0) throw new LazuliError("USAGE", `${what} must be the base64 of "user:password"`);
  return { username: text.slice(0, colon), password: text.slice(colon + 1) };
}

function httpAccess(settings: Section): AccessOptions {
  settings.ignore("timeout", "connect_timeout", "retry_limit", "readahead", "readahead_sec");
  const proxy = settings.section("proxy");
  proxy.ignore("ping_url", "check_interval", "check_pause_elapsed");
  proxy.refuse("dragonfly_scheduler_endpoint");
  const [url, fallback, useHttp] = [proxy.text("url"), proxy.flag("fallback", true), proxy.flag("use_http")];
  if (url && !/^https?:\/\/./i.test(url)) throw proxy.error("url", "must start with http:// or https://");
  return {
    plainHttp: settings.choice("scheme", ["http", "https"]) === "http",
    insecure: settings.flag("skip_verify"),
    caFiles: settings.texts("ca_cert_files").map((file) => resolve(file)),
    blobProxy: url ? { url, fallback, useHttp } : undefined,
  };
}

function registry(settings: Section): Backend {
  settings.refuse("blob_url_scheme", "blob_redirected_host");
  const access = httpAccess(settings);
  let host = settings.required("host").toLowerCase().replace(/\/$/, "");
  if (/[/@]/.test(host)) throw settings.error("host", "must be a host name and a port only");
  // In a reference, a bare name would be read as an account on Docker Hub.
  if (!/[.:]/.test(host) && host !== "localhost") host += access.plainHttp ? ":80" : ":443";
  const auth = settings.text("auth");
  const registryToken = settings.text("registry_token");
  return {
    type: "registry",
    repository: `${host}/${settings.required("repo")}`,
    access: {
      ...access,
      credentials: { ...(auth && decodeAuth(auth, "auth")), ...(registryToken && { registryToken }) },
    },
  };
}

function localfs(settings: Section): Backend {
  // nydus-snapshotter writes these for every back end.
  settings.ignore("readahead", "readahead_sec", "proxy");
  const [dir, blobFile] = [settings.text("dir"), settings.text("blob_file")];
  const dirs = [...(dir ? [dir] : []), ...settings.texts("alt_dirs")].map((path) => resolve(path));
  if (dirs.length === 0 && !blobFile) throw settings.error("dir", "is missing");
  return { type: "localfs", dirs, blobFile: blobFile && resolve(blobFile) };
}

function s3(settings: Section): Backend {
  return {
    type: "s3",
    endpoint: settings.text("endpoint") ?? "",
    region: settings.required("region"),
    bucket: settings.required("bucket_name"),
    prefix: settings.text("object_prefix") ?? "",
    accessKeyId: settings.text("access_key_id") ?? "",
    secretAccessKey: settings.text("access_key_secret") ?? "",
    access: httpAccess(settings),
  };
}

function httpProxy(settings: Section): Backend {
  const address = settings.required("addr");
  return {
    type: "http-proxy",
    address: address.includes("://") ? address : resolve(address),
    path: settings.text("path") ?? "",
    access: httpAccess(settings),
  };
}
