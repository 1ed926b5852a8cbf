import { checkLimit, LIMITS } from "../../format/limits.js";
import { parseIndex } from "../manifest.js";
import { MEDIA } from "../media.js";
import { digestHex } from "../reference.js";
import { referrersByTag } from "../referrers.js";
import type { Descriptor } from "../types.js";
import type { Repository } from "./repository.js";

/** What a page counts for at least, so that an endless chain of empty ones reaches the limit soon. */
const PAGE_BYTES = 16 * 1024;

/** By the referrers API, page by page, or else by the tag that stands in for it. */
export async function listReferrers(repository: Repository, subject: string): Promise<Descriptor[]> {
  digestHex(subject);
  const what = `the referrers of ${repository.name}@${subject}`;
  const listed = await repository.ask("resolve", async (endpoint, { stallMs }) => {
    const pages: Descriptor[][] = [];
    let total = 0;
    for (let page: string | URL | undefined = `referrers/${subject}`; page; ) {
      const reply = await endpoint.fetch(page, { headers: { accept: MEDIA.ociIndex }, stallMs });
      if (!reply.ok || reply.isHtml) {
        const error = await endpoint.failure(reply, what);
        // Registries that lack the route answer it in many ways.
        if (pages.length === 0 && reply.status < 429) return undefined;
        throw error;
      }
      const bytes = await reply.bytes(LIMITS.documentBytes);
      total += Math.max(bytes.length, PAGE_BYTES);
      checkLimit("documentBytes", total, `bytes in ${what}`);
      pages.push(parseIndex(bytes).manifests);
      const next = /<([^>]+)>\s*;\s*rel="?next/.exec(String(reply.headers.link))?.[1];
      page = next && URL.canParse(next, reply.url.href) ? new URL(next, reply.url) : undefined;
      if (page && page.origin !== reply.url.origin) break;
    }
    return pages.flat();
  });
  return listed ?? referrersByTag((tag) => repository.readDocument(tag), subject);
}
